import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.JMSException;
import javax.jms.MapMessage;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.ObjectMessage;
import javax.jms.Session;
import javax.jms.StreamMessage;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.ClassRule;
import org.junit.Test;

/** What a message carries, between JMS programs and to and from gRPC. */
public final class MessagesTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    private Message passOn(Session session, Message message) throws Exception {
        session.createProducer(queue).send(message);
        MessageConsumer consumer = session("c").createConsumer(queue);
        Message got = next(consumer);
        consumer.close();
        return got;
    }

    @Test
    public void everyKindOfBodyArrivesAsItWasWithAndWithoutCompression() throws Exception {
        for (String options : List.of("", "jms.useCompression=true", "wireFormat.version=10")) {
            Session session = session("a", Session.AUTO_ACKNOWLEDGE, options);
            for (String text : Arrays.asList(null, "", "é\0😀", "half \ud83d", "long ".repeat(200_000))) {
                assertEquals(text, text(passOn(session, session.createTextMessage(text))));
            }
            BytesMessage bytes = session.createBytesMessage();
            bytes.writeLong(-2);
            assertEquals(-2, ((BytesMessage) passOn(session, bytes)).readLong());
            MapMessage map = session.createMapMessage();
            map.setShort("n", (short) 7);
            assertEquals((short) 7, ((MapMessage) passOn(session, map)).getObject("n"));
            StreamMessage stream = session.createStreamMessage();
            stream.writeChar('x');
            assertEquals('x', ((StreamMessage) passOn(session, stream)).readObject());
            assertEquals("object", ((ObjectMessage) passOn(session, session.createObjectMessage("object"))).getObject());
            assertEquals(session.createMessage().getClass(), passOn(session, session.createMessage()).getClass());
        }
    }

    @Test
    public void headersAndPropertiesKeepTheirValuesAndTypes() throws Exception {
        Session session = session("a");
        Message sent = session.createMessage();
        List<Object> values = Arrays.asList(true, (byte) -1, (short) -2, -3, -4L, 1.1f, 2.2, Float.NaN, "é\0😀",
                "x".repeat(20_000), 'c', List.of(1, "a"), Map.of("k", 2L), null);
        for (int at = 0; at < values.size(); at++) {
            sent.setObjectProperty("p" + at, values.get(at));
        }
        sent.setJMSCorrelationID("order 7");
        sent.setJMSType("invoice");
        sent.setJMSReplyTo(new ActiveMQTopic("my replies"));
        sent.setStringProperty("JMSXGroupID", "group");
        sent.setIntProperty("JMSXGroupSeq", 3);
        session.createProducer(queue).send(sent, DeliveryMode.NON_PERSISTENT, 8, 600_000);
        String selector = "JMSMessageID = '%s' AND JMSTimestamp = %d AND JMSType = 'invoice' AND JMSXGroupSeq = 3 AND p3 = -3";
        Message got = next(session("c").createConsumer(queue, selector.formatted(sent.getJMSMessageID(), sent.getJMSTimestamp())));
        for (int at = 0; at < values.size(); at++) {
            assertEquals("p" + at, values.get(at), got.getObjectProperty("p" + at));
        }
        assertEquals(headers(sent), headers(got));
    }

    private static List<Object> headers(Message it) throws JMSException {
        return List.of(it.getJMSMessageID(), it.getJMSCorrelationID(), it.getJMSType(), it.getJMSReplyTo(),
                it.getJMSDestination(), it.getJMSDeliveryMode(), it.getJMSPriority(), it.getJMSTimestamp(), it.getJMSExpiration(),
                it.getJMSRedelivered(), it.getStringProperty("JMSXGroupID"), it.getIntProperty("JMSXGroupSeq"));
    }

    @Test
    public void grpcAndJmsExchangeTextBytesAndTypedHeaders() throws Exception {
        NETWORK.spanmq("pub", "queue:" + name, "é😀", "--text", "-H", "n:=7", "-H", "x:=1.5", "-H", "ok:=true");
        NETWORK.spanmq("pub", "queue:" + name, "raw");
        Session session = session("c");
        MessageConsumer consumer = session.createConsumer(queue);
        Message text = expect(consumer, "é😀");
        assertEquals(List.of(7L, 1.5, true), List.of(text.getObjectProperty("n"), text.getObjectProperty("x"), text.getObjectProperty("ok")));
        assertEquals(3, ((BytesMessage) next(consumer)).getBodyLength());
        consumer.close();

        Message sent = session.createTextMessage("é😀");
        sent.setShortProperty("n", (short) 7);
        session.createProducer(queue).send(sent);
        String json = NETWORK.spanmq("sub", "queue:" + name, "--count", "1", "-o", "json");
        for (String part : List.of("\"body\":\"é😀\"", "\"n\":7", sent.getJMSMessageID())) {
            assertTrue(json, json.contains(part));
        }
    }

    @Test
    public void jmsAnswersAGrpcRequest() throws Exception {
        Session session = session("c");
        MessageConsumer requests = session.createConsumer(queue);
        FutureTask<String> asked = new FutureTask<>(() -> NETWORK.spanmq("request", "queue:" + name, "ping", "--text"));
        new Thread(asked).start();
        Message request = expect(requests, "ping");
        Message reply = session.createTextMessage("pong");
        reply.setJMSCorrelationID(request.getJMSCorrelationID());
        session.createProducer(request.getJMSReplyTo()).send(reply);
        assertEquals("pong", asked.get().strip());
    }

    @Test
    public void higherPriorityGoesFirstAndADelayedMessageLast() throws Exception {
        Session session = session("a");
        MessageProducer producer = session.createProducer(queue);
        Message delayed = session.createTextMessage("delayed");
        delayed.setLongProperty("AMQ_SCHEDULED_DELAY", 1_500);
        producer.send(delayed, DeliveryMode.PERSISTENT, 9, 0);
        producer.send(session.createTextMessage("expired"), DeliveryMode.PERSISTENT, 9, 1);
        producer.send(session.createTextMessage("low"), DeliveryMode.PERSISTENT, 1, 0);
        producer.send(session.createTextMessage("high"), DeliveryMode.PERSISTENT, 8, 0);
        MessageConsumer consumer = session("c").createConsumer(queue, "JMSPriority < 9");
        expect(consumer, "high low");
        expect(session.createConsumer(queue), "delayed");
        assertTrue(System.currentTimeMillis() >= delayed.getJMSTimestamp() + 1_500);
        expect(session.createConsumer(new ActiveMQQueue("dlq." + name)), "expired");
    }

    @Test
    public void asynchronousSendsKeepTheirOrderWithinAWindowAndOutlastTheClose() throws Exception {
        Connection connection = connect("a", "jms.useAsyncSend=true&jms.producerWindowSize=8192");
        send(connection.createSession(false, Session.AUTO_ACKNOWLEDGE), queue, numbers(300));
        connection.close();
        assertEquals(300, NETWORK.stored("queue:" + name));
        expect(session("c").createConsumer(queue), numbers(300));
    }
}
