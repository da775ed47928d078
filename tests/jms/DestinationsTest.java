import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import java.util.ArrayList;
import java.util.Enumeration;
import java.util.List;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.Destination;
import javax.jms.InvalidClientIDException;
import javax.jms.InvalidDestinationException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TemporaryQueue;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.ClassRule;
import org.junit.Test;

/** Topics, subscriptions, temporary destinations, and who gets what. */
public final class DestinationsTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    @Test
    public void eachSpokeGetsOneCopyWithTheClientsOwnFilterOff() throws Exception {
        List<MessageConsumer> subscribers = new ArrayList<>();
        for (String spoke : List.of("c", "d")) {
            subscribers.add(session(spoke, Session.AUTO_ACKNOWLEDGE, "jms.checkForDuplicates=false").createConsumer(topic));
        }
        Session session = session("a");
        send(session, topic, numbers(50));
        for (MessageConsumer subscriber : subscribers) {
            expect(subscriber, numbers(50));
        }
        for (String word : List.of("once", "end")) {
            session.createProducer(topic).send(session.createTextMessage(word), DeliveryMode.NON_PERSISTENT, 4, 0);
        }
        for (MessageConsumer subscriber : subscribers) {
            expect(subscriber, "once end");
        }
    }

    @Test
    public void wildcardsCompositesAndNamesWithSpaces() throws Exception {
        Session reader = session("c");
        MessageConsumer all = reader.createConsumer(new ActiveMQTopic(name + ".>"));
        MessageConsumer both = reader.createConsumer(new ActiveMQQueue(name + " one," + name + " two"));
        Session session = session("a");
        send(session, topic, "top");
        expect(all, "top");
        send(session, new ActiveMQQueue(name + " two,topic://" + name + ".x y"), "both");
        assertEquals(new ActiveMQTopic(name + ".x y"), expect(all, "both").getJMSDestination());
        assertEquals(new ActiveMQQueue(name + " two"), expect(both, "both").getJMSDestination());
    }

    @Test
    public void noLocalLeavesOutTheConnectionsOwn() throws Exception {
        Session session = session("c");
        MessageConsumer others = session.createConsumer(topic, null, true);
        send(session, topic, "own");
        send(session("a"), topic, "other");
        expect(others, "other");
    }

    @Test
    public void aDurableSubscriptionKeepsIsReplacedAndEnds() throws Exception {
        Session publisher = session("a");
        String options = "jms.clientID=" + name;
        Connection first = connect("c", options);
        MessageConsumer attached = first.createSession(false, Session.AUTO_ACKNOWLEDGE).createDurableSubscriber(topic, "s");
        publisher.createProducer(topic).send(publisher.createTextMessage("fleeting"), DeliveryMode.NON_PERSISTENT, 4, 0);
        expect(attached, "fleeting");
        first.close();
        send(publisher, topic, "kept");

        Session session = session("d", Session.AUTO_ACKNOWLEDGE, options);
        MessageConsumer back = session.createDurableSubscriber(topic, "s");
        expect(back, "kept");
        back.close();
        send(publisher, topic, "dropped");
        ActiveMQTopic other = new ActiveMQTopic(name + ".other");
        MessageConsumer replaced = session.createDurableSubscriber(other, "s", "JMSPriority = 4", false);
        assertEquals(0, NETWORK.stored("topic:" + name));
        send(publisher, other, "new");
        expect(replaced, "new");
        replaced.close();
        session.unsubscribe("s");
        refused(InvalidDestinationException.class, "no durable subscription", () -> session.unsubscribe("s"));
    }

    @Test
    public void aClientIdHasOneConnectionInTheWholeNetwork() throws Exception {
        Connection first = connect("c", "jms.clientID=" + name);
        refused(InvalidClientIDException.class, "is in use", () -> connect("d", "jms.clientID=" + name));
        assertTrue(NETWORK.spanmq("clients").matches("(?s).*OpenWire +" + name + " .*"));
        first.close();
        connect("d", "jms.clientID=" + name);
    }

    @Test
    public void aTemporaryQueueStoresRepliesAndGoesWithItsConnection() throws Exception {
        Connection connection = connect("a", "");
        Session asker = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Session answerer = session("c");
        MessageConsumer requests = answerer.createConsumer(queue);
        TemporaryQueue replies = asker.createTemporaryQueue();
        Destination news = asker.createTemporaryTopic();
        MessageConsumer subscriber = asker.createConsumer(news);
        for (Destination replyTo : List.of(replies, news)) {
            Message request = asker.createTextMessage("ping");
            request.setJMSReplyTo(replyTo);
            asker.createProducer(queue).send(request);
            send(answerer, expect(requests, "ping").getJMSReplyTo(), "pong unread");
        }
        expect(subscriber, "pong");
        expect(asker.createConsumer(replies), "pong");
        connection.close();
        assertFalse(NETWORK.spanmq("queue", "ls").contains(replies.getQueueName()));
    }

    @Test
    public void aBrowserSeesAllAndTakesNothing() throws Exception {
        Session session = session("c", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=7");
        assertFalse(session.createBrowser(queue).getEnumeration().hasMoreElements());
        send(session, queue, numbers(30));
        List<String> seen = new ArrayList<>();
        for (Enumeration<?> all = session.createBrowser(queue).getEnumeration(); all.hasMoreElements();) {
            seen.add(text((Message) all.nextElement()));
        }
        assertEquals(numbers(30), String.join(" ", seen));
        expect(session.createConsumer(queue), numbers(30));
    }

    @Test
    public void eachQueueOfAVirtualTopicGetsEveryMessage() throws Exception {
        Session session = session("c");
        List<Queue> queues = List.of(new ActiveMQQueue("Consumer.A.VirtualTopic." + name), new ActiveMQQueue("Consumer.B.VirtualTopic." + name));
        for (Queue each : queues) {
            session.createConsumer(each).close();
        }
        send(session("a"), new ActiveMQTopic("VirtualTopic." + name), "a b");
        for (Queue each : queues) {
            assertEquals(each, expect(session.createConsumer(each), "a b").getJMSDestination());
        }
    }

    @Test
    public void anExclusiveConsumerOrOneOfHigherPriorityGetsAll() throws Exception {
        for (String option : List.of("consumer.exclusive=true", "consumer.priority=5")) {
            Session plain = session("d");
            MessageConsumer second = plain.createConsumer(queue);
            Session chosen = session("c");
            MessageConsumer first = chosen.createConsumer(new ActiveMQQueue(name + "?" + option));
            send(session("a"), queue, numbers(20));
            expect(first, numbers(20));
            chosen.close();
            send(session("a"), queue, "next");
            expect(second, "next");
            plain.close();
        }
    }

    @Test
    public void aGroupIsWithOneConsumerAtATime() throws Exception {
        List<MessageConsumer> consumers = new ArrayList<>();
        for (String spoke : List.of("c", "d")) {
            consumers.add(session(spoke, Session.CLIENT_ACKNOWLEDGE, "").createConsumer(queue));
        }
        Session session = session("a");
        for (String word : "x1 y1 x2 x3 y2 y3".split(" ")) {
            Message message = session.createTextMessage(word);
            message.setStringProperty("JMSXGroupID", word.substring(0, 1));
            session.createProducer(queue).send(message);
        }
        for (MessageConsumer consumer : consumers) {
            expect(consumer, "%1$s2 %1$s3".formatted(text(next(consumer)).charAt(0)));
        }
    }
}
