import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertTrue;

import java.util.List;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.ClassRule;
import org.junit.Test;

/** Which consumer gets a message, and how the commands show JMS clients. */
public final class GroupsTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    /** Each word's first letter is its group, and a dot closes that. */
    private void sendGrouped(Session session, String words) throws JMSException {
        for (String word : words.split(" ")) {
            Message message = session.createTextMessage(word);
            message.setStringProperty("JMSXGroupID", word.substring(0, 1));
            message.setIntProperty("JMSXGroupSeq", word.endsWith(".") ? -1 : 0);
            session.createProducer(queue).send(message);
        }
    }

    /** A plus marks the first of a group for this consumer. */
    private static void expectGrouped(MessageConsumer consumer, String words) throws JMSException {
        for (String word : words.split(" ")) {
            Message message = next(consumer);
            message.acknowledge();
            assertEquals(word, (message.getBooleanProperty("JMSXGroupFirstForConsumer") ? "+" : "") + text(message));
        }
    }

    private Destination queueWith(String options) {
        return new ActiveMQQueue(name + "?" + options);
    }

    private static void shows(String pattern, String... command) throws Exception {
        String[] printed = {""};
        try {
            Network.await(pattern, () -> (printed[0] = NETWORK.spanmq(command)).matches("(?s).*" + pattern + ".*"));
        } catch (AssertionError cause) {
            throw new AssertionError(printed[0], cause);
        }
    }

    @Test
    public void aGroupStaysWithItsConsumerUntilItIsClosedOrTheConsumerIs() throws Exception {
        Session sender = session("a");
        MessageConsumer owner = session("c", Session.CLIENT_ACKNOWLEDGE, "jms.prefetchPolicy.all=0&jms.clientID=" + name).createConsumer(queue);
        sendGrouped(sender, "x1 y1");
        expectGrouped(owner, "+x1 +y1");
        awaitStored("queue:" + name, 0);

        MessageConsumer other = session("d").createConsumer(queue);
        sendGrouped(sender, "x2 y2 x3. x4 z1");
        expectGrouped(other, "+z1");
        shows("sticks to OpenWire client \"" + name + "\"", "doctor", "queue:" + name);
        expectGrouped(owner, "x2 y2 x3.");
        expectGrouped(other, "+x4");
        sendGrouped(sender, "y3 x5");
        expectGrouped(other, "x5");
        owner.close();
        expectGrouped(other, "+y3");
    }

    @Test
    public void anExclusiveConsumerOfHigherPriorityTakesOverAndKeepsTheOrder() throws Exception {
        Session sender = session("a");
        MessageConsumer low = session("c", Session.CLIENT_ACKNOWLEDGE, "").createConsumer(queueWith("consumer.exclusive=true"));
        send(sender, queue, "before");
        Message held = expect(low, "before");
        // With prefetch 0, a receive asks the home.
        MessageConsumer high = session("d").createConsumer(queueWith("consumer.exclusive=true&consumer.priority=1&consumer.prefetchSize=0"));
        send(sender, queue, "after");
        assertNull(high.receiveNoWait());
        held.acknowledge();
        expect(high, "after");
        high.close();
        send(sender, queue, "again");
        expect(low, "again");
    }

    @Test
    public void aConsumerWithAPriorityGetsAllWhileItsPrefetchHasRoom() throws Exception {
        session("d").createConsumer(queue);
        MessageConsumer high = session("c").createConsumer(queueWith("consumer.priority=1&consumer.prefetchSize=40"));
        Session sender = session("a", Session.SESSION_TRANSACTED, "");
        for (int burst = 0; burst < 15; burst++) {
            send(sender, queue, numbers(6));
            sender.commit();
            expect(high, numbers(6));
        }
    }

    @Test
    public void noLocalOnAQueueLeavesTheConnectionsOwnMessagesToOthers() throws Exception {
        Session session = session("c", Session.AUTO_ACKNOWLEDGE, "jms.connectionIDPrefix=it's_" + name + "!");
        MessageConsumer consumer = session.createConsumer(queue, "JMSPriority = 4 OR JMSPriority = 5", true);
        send(session, queue, "own");
        send(session("a"), queue, "foreign");
        expect(consumer, "foreign");
        expect(session("d").createConsumer(queue), "own");
    }

    @Test
    public void whatABrokerSetsIsSetAndWhatCannotBeDoneIsRefused() throws Exception {
        Session session = session("c");
        ActiveMQTopic virtual = new ActiveMQTopic("VirtualTopic." + name);
        ActiveMQQueue subscription = new ActiveMQQueue("Consumer.A.VirtualTopic." + name);
        MessageConsumer consumer = session.createConsumer(subscription);
        send(session, virtual, "x");
        ActiveMQMessage got = (ActiveMQMessage) next(consumer);
        assertEquals(virtual, got.getOriginalDestination());
        // Each of the three is read from another process's clock.
        assertEquals(got.getJMSTimestamp(), got.getBrokerInTime(), Network.PATIENCE_MS);
        assertEquals(got.getJMSTimestamp(), got.getBrokerOutTime(), Network.PATIENCE_MS);
        assertTrue(got.getBrokerInTime() <= got.getBrokerOutTime());
        session.createProducer(queue).send(got);
        assertEquals(virtual, ((ActiveMQMessage) next(session.createConsumer(queue))).getOriginalDestination());

        refused(JMSException.class, "noLocal", () -> session.createConsumer(subscription, null, true));
        refused(JMSException.class, "cannot be negative", () -> session.createConsumer(queueWith("consumer.prefetchSize=-1")));
        Message removal = session.createMessage();
        removal.setStringProperty("AMQ_SCHEDULER_ACTION", "REMOVEALL");
        MessageProducer management = session.createProducer(new ActiveMQTopic("ActiveMQ.Scheduler.Management"));
        refused(JMSException.class, "AMQ_SCHEDULER_ACTION", () -> management.send(removal));
    }

    @Test
    public void theCommandsNameClientsAndTraceAMessageByItsJmsId() throws Exception {
        String from = name + "-from";
        String to = name + "-to";
        Connection sending = connect("a", "jms.clientID=" + from);
        Connection receiving = connect("c", "jms.clientID=" + to);
        Session sender = sending.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Session receiver = receiving.createSession(false, Session.CLIENT_ACKNOWLEDGE);
        List<MessageConsumer> consumers = List.of(receiver.createConsumer(queue), receiver.createDurableSubscriber(topic, "s"));
        send(sender, topic, "kept");
        Message kept = next(consumers.get(1));
        kept.acknowledge();
        shows("nothing is wrong", "doctor", "topic:" + name);
        sender.createProducer(topic).send(sender.createMessage(), DeliveryMode.NON_PERSISTENT, 4, 0);
        Message live = next(consumers.get(1));
        send(sender, queue, "held");
        Message held = next(consumers.get(0));

        shows("producer +a +OpenWire +" + from + " [^\n]*queue:" + name + " +3\n", "clients");
        shows("consumer +c +OpenWire +" + to + " [^\n]*queue:" + name + " +1\n", "clients");
        shows("OpenWire +" + from + " +a +3 +0\n", "stats");
        shows("OpenWire +" + to + " +c +0 +2\n", "stats", "topic:" + name);
        shows("held unacknowledged, the oldest for \\d+ s by OpenWire client \"" + to + "\"", "doctor", "queue:" + name);
        held.acknowledge();
        sending.close();
        receiving.close();
        String path = "published by OpenWire client \"" + from + "\".*delivered to c-\\w+ \\(OpenWire client \"" + to + "\"\\)";
        for (Message message : List.of(kept, live, held)) {
            shows(path, "trace", message.getJMSMessageID());
        }

        Session transacted = session("a", Session.SESSION_TRANSACTED, "jms.clientID=" + from);
        send(transacted, queue, "committed");
        transacted.commit();
        send(transacted, queue, "undone");
        transacted.rollback();
        shows("producer +a +OpenWire +" + from + " [^\n]*queue:" + name + " +1\n", "clients");
        shows("OpenWire +" + from + " +a +1 +0\n", "stats");
        MessageConsumer consumer = session("d").createConsumer(queue);
        shows("published by OpenWire client \"" + from + "\".*acknowledged", "trace", next(consumer).getJMSMessageID());
        NETWORK.spanmq("pub", "queue:" + name, "foreign");
        shows("published.*acknowledged", "trace", next(consumer).getJMSMessageID());
    }
}
