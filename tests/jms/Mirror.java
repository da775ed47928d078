import java.util.Collections;
import java.util.Enumeration;
import javax.jms.Connection;
import javax.jms.MapMessage;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageEOFException;
import javax.jms.Session;
import javax.jms.StreamMessage;
import org.apache.activemq.ActiveMQConnectionFactory;

/** Reads a map and then a stream from a queue, and answers each with a copy: {@code Mirror ADDRESS QUEUE}. */
final class Mirror {
    public static void main(String[] args) throws Exception {
        Connection connection = new ActiveMQConnectionFactory("tcp://" + args[0]).createConnection();
        try {
            Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            MessageConsumer consumer = session.createConsumer(session.createQueue(args[1]));
            connection.start();

            MapMessage map = (MapMessage) consumer.receive();
            MapMessage mapCopy = session.createMapMessage();
            for (Object name : Collections.list((Enumeration<?>) map.getMapNames())) {
                mapCopy.setObject((String) name, map.getObject((String) name));
            }
            answer(session, map, mapCopy);

            StreamMessage stream = (StreamMessage) consumer.receive();
            StreamMessage streamCopy = session.createStreamMessage();
            try {
                while (true) {
                    streamCopy.writeObject(stream.readObject());
                }
            } catch (MessageEOFException end) {
                answer(session, stream, streamCopy);
            }
        } finally {
            connection.close();
        }
    }

    private static void answer(Session session, Message request, Message reply) throws Exception {
        session.createProducer(request.getJMSReplyTo()).send(reply);
    }
}
